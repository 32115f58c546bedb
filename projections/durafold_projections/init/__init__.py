"""`durafold init`: a config from a supervisord.conf or a Procfile."""
