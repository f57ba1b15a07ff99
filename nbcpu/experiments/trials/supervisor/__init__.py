"""The supervisor: the parent of all trial servers. It runs none of the user's code, so it can always act."""
