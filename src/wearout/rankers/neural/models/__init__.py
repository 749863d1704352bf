"""The PyTorch definitions of FRec and its 13 baselines, one to a file.

`layers`, `attention` and `recurrent` hold what several networks share. Shapes throughout: B histories of L
slots, C candidates for each, K interests, width d. `x` names the history's vectors and `e` the candidates'.
"""
