"""From the files, data sets and lists that users have to checked examples."""
