"""Where minibatches come from: logs, rollouts or a replay."""
