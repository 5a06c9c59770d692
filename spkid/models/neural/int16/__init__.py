"""CAM++ with int16 products, which AVX2 computes at twice the rate of float32 products.

OpenVINO has no such mode, and its int8 mode is both slower and too imprecise for this network.
"""
