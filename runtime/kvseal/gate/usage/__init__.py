"""What each tenant used. The `log` has each request's tokens, and `totals` adds them up."""
