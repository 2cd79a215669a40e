"""One model on several cards. It is built for one, and divided from outside before its weights are read."""
