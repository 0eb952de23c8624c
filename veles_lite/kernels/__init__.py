"""Units that compute on devices, and the launches that they are made of."""
