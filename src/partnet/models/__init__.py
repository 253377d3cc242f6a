"""The network's definition: `nn.Module`s and functions of tensors, in float32.

Shape symbols: B images, N channels, H x W feature map, G x G token grid, T tokens, R regions, F feature size,
C classes, P part detectors, M ensemble members, S image side in pixels.
"""
