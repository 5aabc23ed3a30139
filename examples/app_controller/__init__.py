"""A controller that fetches, renders and deploys Apps for tenants who do not trust each other."""
