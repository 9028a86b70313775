"""PettingZoo envs as raw envs, with a row for each agent. PettingZoo itself is never imported."""
