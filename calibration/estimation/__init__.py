"""Estimators of belt motion and of the ejection window, from test seeds."""
