"""A method is a module here whose `train(run)` gives the networks to publish, by member name, cheapest first."""
