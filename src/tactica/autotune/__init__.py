"""Times candidates in a child process, and keeps their times between builds."""
