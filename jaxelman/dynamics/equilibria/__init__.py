"""Where can a delayed network rest, and is it stable there?"""
