"""The driver's side of a trial: the steps that the scripts of scenarios are made of."""
