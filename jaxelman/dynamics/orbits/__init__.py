"""What is the periodic response to a periodic input, and what is its derivative?"""
