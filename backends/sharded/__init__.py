"""Arrays that span devices."""
