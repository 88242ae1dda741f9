"""Checks stored costs against the providers' exports, and mends them."""
