"""Infers what each tensor is to its model: a convolution's weight, a dense layer's, an embedding table, and so on.

A shape does not say which axis is which, and a checkpoint does not store its layers' classes. So inference gathers
evidence, and returns every candidate role that the evidence allows, the likeliest first, with a reason in words. It
never chooses among them. The caller asks its preset what it would do for each candidate, and goes on only if the
answers agree. `inference.py` takes the kinds of evidence in order of trust: a stated layout, a graph (`graphs.py`),
and last the shapes of sibling tensors, config.json and the words in a name (`names.py`).

For example, take these tensors:

    up.0.weight  (64, 32, 4, 4)      up.0.bias  (32,)      mix.weight  (4, 6)

`layers.py` gathers them into the layers up.0 and mix. A bias has one value for each output channel. That of up.0 fits
the weight's second axis and not its first, so `convolutions.py` leaves one candidate, conv_transpose, and `groups.py`
finds 32 / 32 = 1 group. The layer mix has no bias and no known word in its name, so `names.py` returns three
candidates: dense, embedding and dense_io. The preset channels-last changes none of the three, and the job goes on.
The preset flax transposes only the first, so the job stops and asks for a rule.
"""
