"""`qgemm.profile`: when each warp role of a kernel waits and works, and what that shows."""
