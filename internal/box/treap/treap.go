// Package treap keeps a search tree shallow, for owners whose nodes describe their subtrees
// so that a search can skip one or take it whole. The owner writes its own searches.
//
// A tree is a pointer to its root, or nil. It has no lock of its own.
package treap

// A Node is in search order by its Value, and in heap order by a hash of its ID. A hash
// balances the tree as a random rank would, and takes no memory.
type Node[V any] struct {
	Left, Right *Node[V]
	ID          uint64 // no other node of the tree has it; it orders equal values
	Value       V
}

// A Value is what an owner keeps in a node.
type Value[V any] interface {
	*V
	// Compare gives the search order.
	Compare(other *V) int
	// Update is called on each node whose subtree has changed, children first. A missing
	// child is nil.
	Update(id uint64, left, right *Node[V])
}

func (n *Node[V]) rank() uint64 {
	h := n.ID * 0x9e3779b97f4a7c15
	return (h ^ h>>32) * 0xd6e8feb86659fd93
}

func before[V any, P Value[V]](a, b *Node[V]) bool {
	order := P(&a.Value).Compare(&b.Value)
	return order < 0 || order == 0 && a.ID < b.ID
}

// Insert adds n to the tree at root, and returns the new root.
func Insert[V any, P Value[V]](root, n *Node[V]) *Node[V] {
	switch {
	case root == nil || root.rank() < n.rank():
		n.Left, n.Right = split[V, P](root, n)
		root = n
	case before[V, P](root, n):
		root.Right = Insert[V, P](root.Right, n)
	default:
		root.Left = Insert[V, P](root.Left, n)
	}
	P(&root.Value).Update(root.ID, root.Left, root.Right)
	return root
}

// Remove takes the node with an ID out of the tree at root, and returns the new root. The node
// must be there, and liesRight tells whether it comes after another.
func Remove[V any, P Value[V]](root *Node[V], id uint64, liesRight func(of *Node[V]) bool) *Node[V] {
	switch {
	case root.ID == id:
		return merge[V, P](root.Left, root.Right)
	case liesRight(root):
		root.Right = Remove[V, P](root.Right, id, liesRight)
	default:
		root.Left = Remove[V, P](root.Left, id, liesRight)
	}
	P(&root.Value).Update(root.ID, root.Left, root.Right)
	return root
}

// split divides a tree into the nodes that come before key, and the rest.
func split[V any, P Value[V]](root, key *Node[V]) (low, high *Node[V]) {
	switch {
	case root == nil:
		return nil, nil
	case before[V, P](root, key):
		low = root
		root.Right, high = split[V, P](root.Right, key)
	default:
		high = root
		low, root.Left = split[V, P](root.Left, key)
	}
	P(&root.Value).Update(root.ID, root.Left, root.Right)
	return low, high
}

// merge makes one tree of two, where all of low comes before all of high.
func merge[V any, P Value[V]](low, high *Node[V]) (root *Node[V]) {
	switch {
	case low == nil:
		return high
	case high == nil:
		return low
	case low.rank() > high.rank():
		root, low.Right = low, merge[V, P](low.Right, high)
	default:
		root, high.Left = high, merge[V, P](low, high.Left)
	}
	P(&root.Value).Update(root.ID, root.Left, root.Right)
	return root
}
