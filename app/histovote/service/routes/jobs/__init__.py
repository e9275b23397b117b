"""The routes that need a workspace. They are imported only when there is one, since slides need large libraries."""
