"""Small classifiers on frozen networks: the `default` recipe, and adapting a model. None of it needs TensorFlow."""
