"""What both packages need: errors, notices, durable writes and the user's own code."""
