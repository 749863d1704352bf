"""The tables and figures of the FAR and FRec papers, for any log."""
