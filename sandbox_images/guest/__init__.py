"""The program that runs in every sandbox, where it is loaded as `sandgate_guest`.

It is compiled at each start, perhaps in an image with no .pyc files, so it imports late and little.
"""
