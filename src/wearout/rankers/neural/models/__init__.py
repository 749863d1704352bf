"""The thirteen networks that the FRec paper compares with, one to a file, on the shared trainer.

`rankers.py` names them and holds their settings, without PyTorch. `layers.py`, `attention.py` and
`recurrent.py` hold what several share.

Shapes: B histories of L slots, C candidates for each, K interests, width d.
"""
