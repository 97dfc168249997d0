"""What the tests share: pools of live ranks, the plain model as a judge, and a count of live bytes."""
