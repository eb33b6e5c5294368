"""From a formula to a normal form: a back end's operators take the place of the connectives."""
