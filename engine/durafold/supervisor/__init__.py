"""The process supervisor, a folder for each subject."""
