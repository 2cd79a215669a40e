"""One file a family, named after its `model_type`, with the model in a class called `Model`."""
