"""Converts a torch function of one image to an ONNX graph, in float32 or int8, by recording one eager call.

`torch.onnx.export` takes about a minute for this network, and cannot keep its data-dependent branches. Training and
the first load of a model both convert it, so the conversion has to take about as long as a few forward passes.
"""
