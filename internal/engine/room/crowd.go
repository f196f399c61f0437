package room

// A crowd is many replicas in use at the head of the policy's order. It would cost every search a
// pass over them. So a search that finds an idle replica behind a crowd puts the crowd last, and
// later searches put back those that are free again. Without that, the patterns of bench/growth's
// TestPatterns that keep many leases are quadratic.
type crowd struct {
	allowance int         // how many more replicas the search may pass before they count
	passed    []candidate // those that it passed after that, since the latest idle one
}

const (
	minCrowd = 32 // fewer are cheaper to pass than to move
	maxLooks = 4  // at replicas that are still in use, for each search
)

// thin returns replicas that were put last to their places. It has to look at them, since the
// release of a hit tells nobody.
func (c *crowd) thin(r *Room) {
	c.allowance = minCrowd
	for looks := 0; looks < maxLooks; {
		r.mu.Lock()
		next, ok := r.ranking.NextLast()
		r.mu.Unlock()
		switch {
		case !ok:
			return
		case r.belongsLast(next):
			looks, c.allowance = looks+1, 0 // the crowd is still there
		default:
			r.mu.Lock()
			r.ranking.PutBack(next.Item.Entry())
			r.mu.Unlock()
		}
	}
}

// pass notes a replica that is not idle.
func (c *crowd) pass(inUse candidate) {
	c.allowance--
	if c.allowance < 0 {
		c.passed = append(c.passed, inUse)
	}
}

// putLast follows the finding of an idle replica.
func (c *crowd) putLast(r *Room) {
	for _, passed := range c.passed {
		if r.belongsLast(passed) {
			r.mu.Lock()
			r.ranking.PutLast(passed.Item.Entry())
			r.mu.Unlock()
		}
	}
	c.passed = nil
}

// belongsLast reports whether a search would take any idle replica before c.
func (r *Room) belongsLast(c candidate) bool {
	s := c.Item.Standing()
	return c.Expected || s.Leased || s.Doomed || s.Doubtful || s.Pending && r.stalled.Load()
}
