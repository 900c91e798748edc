"""Files and data sets -> records. What a record means is the caller's business."""
