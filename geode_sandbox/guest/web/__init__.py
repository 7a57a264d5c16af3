"""web_fetch and web_search. They run as the workload, and PID 1 never loads them."""
