package task

import (
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/tracker"
)

// A byteSet is one range or view of a buffer, with the unfinished tasks that name it.
// Runtime.mu guards its fields.
//
// Programs name the same bytes again and again, so tasks are recorded by byte set. An
// interval map of last writers would instead cost a step for each row of each strided
// access.
type byteSet struct {
	shape        region.Shape
	sameKey      *byteSet // the next with the same buffer and bounds
	operands     int      // how many name it; with none it is idle
	notPurgeable bool     // its buffer is known not to be purgeable

	writer   *node      // the latest task that writes it, unless a later write covers it
	readers  []*operand // those submitted since that write; a join may stand for the older ones
	upcoming []upcoming // by worker, and last for tasks that may yet go to any

	branch
	footprint footprint // last, since a task on a lone byte set never reads it
}

type byteSetKey struct {
	buffer tracker.ID
	bounds region.Range
}

// A byteSetTable holds the byte sets that unfinished tasks name, and a bounded number
// of idle ones. Runtime.mu guards it.
type byteSetTable struct {
	byKey map[byteSetKey]*byteSet
	trees map[tracker.ID]*byteSet // the root for each buffer
	total int
	idle  int
}

// spareByteSets is how many idle byte sets may stay beyond the number of others.
// Keeping some spares a loop from making them again whenever the runtime catches up.
const spareByteSets = 8192

// findLocked returns the byte set that is exactly op's, or nil.
func (t *byteSetTable) findLocked(op *operand) *byteSet {
	s := t.byKey[byteSetKey{op.buffer, op.shape.Bounds()}]
	for s != nil && !s.shape.Equal(op.shape) {
		s = s.sameKey
	}
	return s
}

// producerLocked returns the latest unfinished task that writes a byte of op, or nil.
func (t *byteSetTable) producerLocked(op *operand) *node {
	root := t.trees[op.buffer]
	if root == nil || op.shape.Empty() {
		return nil
	}
	q := search{shape: op.shape}
	switch s := t.findLocked(op); {
	case s == nil:
		f := footprintOf(op.shape)
		q.footprint = &f
	case s.aloneLocked():
		return s.writer
	default:
		q.footprint = &s.footprint
	}
	return q.latestWriterLocked(root, nil)
}

// addLocked counts op in its byte set, which it makes if need be, and returns that.
func (t *byteSetTable) addLocked(op *operand, workers int) *byteSet {
	if s := t.findLocked(op); s != nil {
		if s.operands++; s.operands == 1 {
			t.idle--
		}
		return s
	}
	if t.byKey == nil {
		t.byKey, t.trees = map[byteSetKey]*byteSet{}, map[tracker.ID]*byteSet{}
	}
	key := byteSetKey{op.buffer, op.shape.Bounds()}
	s := &byteSet{shape: op.shape, footprint: footprintOf(op.shape), sameKey: t.byKey[key], operands: 1, upcoming: make([]upcoming, workers)}
	t.byKey[key] = s
	t.setRootLocked(op.buffer, insertLocked(t.trees[op.buffer], s))
	t.total++
	return s
}

func (t *byteSetTable) setRootLocked(buffer tracker.ID, root *byteSet) {
	if root == nil {
		delete(t.trees, buffer)
		return
	}
	root.parent, t.trees[buffer] = nil, root
}

// removeLocked takes op, whose task has ended, out of its byte set.
func (t *byteSetTable) removeLocked(op *operand) {
	s := op.bytes
	if s.writer == op.node {
		s.writer = nil
		s.changedLocked()
	}
	if op.reader > 0 {
		last := len(s.readers) - 1
		moved := s.readers[last]
		s.readers[op.reader-1], moved.reader = moved, op.reader
		s.readers[last], s.readers = nil, s.readers[:last]
		s.changedLocked()
	}
	if s.operands--; s.operands > 0 {
		return
	}
	if t.idle++; t.idle > t.total-t.idle+spareByteSets {
		t.dropIdleLocked()
	}
}

// dropIdleLocked drops the idle byte sets.
func (t *byteSetTable) dropIdleLocked() {
	for buffer, root := range t.trees {
		t.setRootLocked(buffer, withoutIdleLocked(root))
	}
	for key, s := range t.byKey {
		var kept *byteSet
		for s != nil {
			next := s.sameKey
			if s.operands > 0 {
				s.sameKey, kept = kept, s
			}
			s = next
		}
		if t.byKey[key] = kept; kept == nil {
			delete(t.byKey, key)
		}
	}
	t.total, t.idle = t.total-t.idle, 0
}

// addReaderLocked enters op among the readers of s.
func (s *byteSet) addReaderLocked(op *operand) {
	s.readers = append(s.readers, op)
	op.reader = len(s.readers)
	s.changedLocked()
}

// replaceReadersLocked makes j, which follows all the readers of s, its only one. The
// summaries above s stay usable, since j ends just when the last of those readers does.
func (s *byteSet) replaceReadersLocked(j *node) {
	for _, r := range s.readers {
		r.reader = 0
	}
	j.operands = append(j.operands, operand{node: j, bytes: s, reader: 1})
	s.readers = append(recycle.Emptied(s.readers), &j.operands[0])
	s.operands++
}

// forgetOperandsLocked forgets the writer and readers of s. It is for a write that
// follows them and covers s, so that later tasks need follow only that write.
func (s *byteSet) forgetOperandsLocked() {
	for _, r := range s.readers {
		r.reader = 0
	}
	clear(s.readers)
	s.writer, s.readers = nil, s.readers[:0]
	s.changedLocked()
}
