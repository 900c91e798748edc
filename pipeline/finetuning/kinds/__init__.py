"""The kinds of labels, a file each: how they are read, given to the model and scored."""
