// The service's limits and colours. start.js fills them in before any module that reads them is loaded.

export const facts = {};
