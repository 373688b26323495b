"""How the calls of the model store reach it: in this process, or through `ModelService`."""
