"""Internal: which rows are near each other under a kernel, and the small covariance matrices among them."""
