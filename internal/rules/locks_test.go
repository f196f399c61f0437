package rules

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

// allowed gives the reason for each finding that has to stay.
var allowed = map[string]string{
	"internal/signal: Signal.Wait drops mu":                 "it is the condition variable",
	"internal/sched: RWMutex embeds Mutex":                  "it stands in for sync.RWMutex",
	"clmem: binding.unlock drops c.mu":                      "it only undoes binding.lock, for a set of locks",
	"internal/engine/coherence: Request.unlock drops st.mu": "it only undoes Request.lock, for a set of locks",
	"internal/engine/coherence: Batch.Plan drops st.mu":     "it took the lock in the last turn of its loop, lower in the text",
}

// takers are the methods that lock a mutex for their caller, with the caller's names for it.
var takers = map[string][]string{
	"internal/alloc: enter":      {"p.mu"},           // finds a block's pool, and refuses a stale block
	"internal/engine/room: lock": {"r.mu", "s.r.mu"}, // no holder may see the ranking without the latest hits
	"device/sim: enter":          {"mu"},             // no gate may appear between a call's entry and its effect
}

// TestLocks holds two rules. No function that is given a lock drops it, since its callers would
// count on facts that have changed. And no package can reach the lock of another.
func TestLocks(t *testing.T) {
	module, packages := os.DirFS("../.."), map[string][]*ast.File{}
	err := fs.WalkDir(module, ".", func(name string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case d.IsDir() && name != "." && (d.Name() == "testdata" || d.Name()[0] == '.'):
			return fs.SkipDir
		case !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go"):
			return nil
		}
		src, err := fs.ReadFile(module, name)
		if err == nil {
			packages[path.Dir(name)] = append(packages[path.Dir(name)], parse(t, name, string(src)))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	unused := maps.Clone(allowed)
	for dir, files := range packages {
		for _, finding := range check(dir, files...) {
			key := dir + ": " + finding
			if delete(unused, key); allowed[key] == "" {
				t.Error(key)
			}
		}
	}
	for key := range unused {
		t.Errorf("%q is allowed, and no longer needs to be", key)
	}
}

func TestCheck(t *testing.T) {
	const prelude = "package p; var mu sync.Mutex; type q struct{ gate sync.RWMutex; wake sync.Cond }; "
	for src, want := range map[string]string{
		`func f() { mu.Lock(); defer mu.Unlock(); mu.Unlock(); mu.Lock() }`:     "",
		`func f() { if mu.TryRLock() { mu.RUnlock() } }`:                        "",
		`func f() { t.mu.Lock(); s.Wait(ctx, &t.mu); t.wake.Wait() }`:           "",
		`func f() { mu.Lock(); defer func() { mu.Unlock() }() }`:                "",
		`func f() error { wg.Wait(); feed.Wait(ctx, name); return b.Unlock() }`: "",
		`func f() { d.enter(); mu.Unlock() }`:                                   "",
		`type T struct{ mu sync.Mutex }; type t struct{ sync.Mutex }`:           "",

		`func (t *T) f() { t.mu.Unlock(); t.mu.Lock() }`:       "T.f drops t.mu",
		`func (t T[E]) f() { defer t.gate.RUnlock() }`:         "T.f drops t.gate",
		`func f() { a.mu.Lock(); b.mu.Unlock() }`:              "f drops b.mu",
		`func f() { d.lock(); mu.Unlock() }`:                   "f drops mu",
		`func f() { defer mu.Lock(); mu.Unlock() }`:            "f drops mu",
		`func f() { mu.Lock(); g(func() { mu.Unlock() }) }`:    "f drops mu",
		`func f() { g(func() { mu.Lock() }); mu.Unlock() }`:    "f drops mu",
		`var f = func() { mu.Unlock() }`:                       "a variable drops mu",
		`func f() error { return s.Wait(ctx, &t.gate) }`:       "f drops t.gate",
		`func f(m *sync.Mutex) { s.Wait(ctx, m) }`:             "f drops m",
		`func f() { t.wake.Wait() }`:                           "f drops t.wake.L",
		`type t struct{ n, Mu sync.Mutex }`:                    "t exports Mu",
		`type T struct{ *sync.RWMutex }`:                       "T embeds *sync.RWMutex",
		`type T struct{ inner struct{ Guard *sync.RWMutex } }`: "T exports Guard",
	} {
		if got := strings.Join(check("device/sim", parse(t, "p.go", prelude+src)), "; "); got != want {
			t.Errorf("%s: found %q, want %q", src, got, want)
		}
	}
}

func parse(t *testing.T, name, src string) *ast.File {
	t.Helper()
	file, err := parser.ParseFile(token.NewFileSet(), name, src, parser.SkipObjectResolution)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

// A checker reads one package. It goes by spelling and by the order of the text, not by types
// or the flow of control, so that it sees the files of every platform and build tag.
type checker struct {
	dir            string
	mutexes, conds map[string]bool // the names of fields, parameters and variables
}

// check returns what breaks the rules in a package.
func check(dir string, files ...*ast.File) (findings []string) {
	c := checker{dir, map[string]bool{}, map[string]bool{}}
	for _, file := range files {
		for n := range ast.Preorder(file) {
			switch n := n.(type) {
			case *ast.Field:
				c.declare(n.Names, n.Type)
			case *ast.ValueSpec:
				c.declare(n.Names, n.Type)
			case *ast.TypeSpec:
				findings = append(findings, exposed(n)...)
			}
		}
	}
	for _, file := range files {
		for _, decl := range file.Decls {
			for _, mu := range c.dropped(decl, map[string]bool{}) {
				findings = append(findings, nameOf(decl)+" drops "+mu)
			}
		}
	}
	return slices.Compact(findings)
}

func (c checker) declare(names []*ast.Ident, kind ast.Expr) {
	for _, name := range names {
		if text := types.ExprString(kind); strings.HasSuffix(text, "Mutex") {
			c.mutexes[name.Name] = true
		} else if strings.HasSuffix(text, "sync.Cond") {
			c.conds[name.Name] = true
		}
	}
}

// dropped returns the mutexes that fn unlocks, or waits with, before it has locked them. A
// function literal is a function of its own, unless it is deferred.
func (c checker) dropped(fn ast.Node, locked map[string]bool) (mutexes []string) {
	var statement, deferred *ast.CallExpr
	ast.Inspect(fn, func(n ast.Node) bool {
		switch n := n.(type) {
		case *ast.ExprStmt:
			statement, _ = n.X.(*ast.CallExpr)
		case *ast.DeferStmt:
			statement, deferred = n.Call, n.Call
		case *ast.FuncLit:
			inherited := map[string]bool{}
			if deferred != nil && deferred.Fun == n {
				maps.Copy(inherited, locked)
			}
			mutexes = append(mutexes, c.dropped(n.Body, inherited)...)
			return false
		case *ast.CallExpr:
			takes, drops := c.effect(n, n == statement, len(locked) > 0)
			for _, mu := range takes {
				locked[mu] = locked[mu] || n != deferred
			}
			mutexes = append(mutexes, slices.DeleteFunc(drops, func(mu string) bool { return locked[mu] })...)
		}
		return true
	})
	return mutexes
}

// effect returns the mutexes that a call takes and drops.
func (c checker) effect(call *ast.CallExpr, isStatement, anyLocked bool) (takes, drops []string) {
	last := func(expr string) string { return expr[strings.LastIndex(expr, ".")+1:] }
	receiver, method := methodOf(call)
	switch method {
	case "Lock", "RLock", "TryLock", "TryRLock":
		return []string{receiver}, nil
	case "Unlock", "RUnlock":
		if isStatement && len(call.Args) == 0 { // a mutex's has no argument and no result
			return nil, []string{receiver}
		}
	case "Wait":
		if c.conds[last(receiver)] && !anyLocked { // the text does not say which mutex is its own
			drops = append(drops, receiver+".L")
		}
		for _, arg := range call.Args {
			if mu := strings.TrimPrefix(types.ExprString(arg), "&"); c.mutexes[last(mu)] {
				drops = append(drops, mu)
			}
		}
	}
	return takers[c.dir+": "+method], drops
}

func methodOf(call *ast.CallExpr) (receiver, method string) {
	if sel, ok := call.Fun.(*ast.SelectorExpr); ok {
		return types.ExprString(sel.X), sel.Sel.Name
	}
	return "", ""
}

func nameOf(decl ast.Decl) string {
	fn, ok := decl.(*ast.FuncDecl)
	switch {
	case !ok:
		return "a variable"
	case fn.Recv == nil:
		return fn.Name.Name
	}
	receiver, _, _ := strings.Cut(types.ExprString(fn.Recv.List[0].Type), "[")
	return strings.TrimPrefix(receiver, "*") + "." + fn.Name.Name
}

// exposed returns the mutexes in a type that another package could lock.
func exposed(spec *ast.TypeSpec) (findings []string) {
	for n := range ast.Preorder(spec.Type) {
		st, ok := n.(*ast.StructType)
		if !ok {
			continue
		}
		for _, field := range st.Fields.List {
			kind := types.ExprString(field.Type)
			if !strings.HasSuffix(kind, "Mutex") {
				continue
			}
			if field.Names == nil && spec.Name.IsExported() {
				findings = append(findings, spec.Name.Name+" embeds "+kind)
			}
			for _, name := range field.Names {
				if name.IsExported() {
					findings = append(findings, spec.Name.Name+" exports "+name.Name)
				}
			}
		}
	}
	return findings
}
