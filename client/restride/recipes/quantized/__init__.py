"""Keeps each quantized layer in one piece.

Libraries spell a quantized layer in many ways, but all store it alike: one tensor of narrow floats or integers (the
weight), and smaller tensors beside it that give those values their meaning (its companions: scales, zero points, lookup
tables). `layers.py` finds the tensors beside each weight, and reads from their shapes how they follow it.
When a rule changes a layer, `companions.py` checks where it cuts, and that all parts still match.
`layers.py` also finds tensors elsewhere in the model that a preset must ask about.
"""
