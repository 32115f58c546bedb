"""The output of one supervised process, on its way to a sink."""
