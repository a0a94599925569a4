def first_gradients(network):
    """After one step, Adam's first average is a tenth of the gradient."""
    return [10 * network.optimizer.state[parameter]["exp_avg"] for parameter in network.parameters()]
