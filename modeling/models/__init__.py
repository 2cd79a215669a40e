"""One file a family, named after its `model_type`, with the model in a class called `Model`.

The registry lists the other types that a file serves. A family starts from at most one other, which starts from none.
What more of them share is in `layers`.
"""
