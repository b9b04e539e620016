"""The cost of one tick of the controller, by the number of claims."""
