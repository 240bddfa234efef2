"""Kernels for every card from sm_75 on, in which each warp drives its own tensor core."""
