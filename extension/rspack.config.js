// The default ids hash the checkout's path, so two clones would build different bundles.
module.exports = { optimization: { moduleIds: 'natural' } };
