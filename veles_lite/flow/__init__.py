"""Units, plain and accelerated, their links and gates, and the workflows that run them."""
