"""From a graph to a plan: passes, analyses, and the plan's checker."""
