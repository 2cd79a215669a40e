"""One file for each kind of stateful layer: what it computes, and the state that it keeps."""
