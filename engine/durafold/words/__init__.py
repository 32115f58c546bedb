"""What the words.py of each kit and each subject of the supervisor is written with.

It is pure and private. The command imports those modules, and no engine or owner does.
"""
