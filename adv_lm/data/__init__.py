"""What the data of both softmax models share."""
