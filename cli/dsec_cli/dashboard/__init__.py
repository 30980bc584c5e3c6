"""`dsec dashboard`: a local web page, whose server is an ordinary client of the cluster."""
