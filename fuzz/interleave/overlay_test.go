package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/internal/testdev"
)

const module = "github.com/residency/residency"

// standIns are the names that sched replaces. Any other stays as it is.
var standIns = map[string][]string{
	"atomic": {"Bool", "Int32", "Int64", "Uint32", "Uint64", "Pointer"},
	"sync":   {"Mutex", "RWMutex", "Once", "WaitGroup"},
	"time":   {"Timer", "AfterFunc"},
}

// goTool runs the go command, with none of the tags or modes that GOFLAGS may hold.
func goTool(t *testing.T, verb string, args ...string) []byte {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "go", append([]string{verb, "-tags=", "-race=false", "-buildvcs=false"}, args...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", verb, err, &stderr)
	}
	return out
}

// sources returns the files to instrument: tracker and all of the engine. A Signal takes its owner's mutex, so its
// package and all that use it go together.
func sources(t *testing.T) (files []string) {
	const signal = module + "/internal/signal"
	d := json.NewDecoder(bytes.NewReader(goTool(t, "list", "-deps", "-json=ImportPath,Dir,GoFiles,Imports", module+"/tracker")))
	for d.More() {
		var p struct {
			ImportPath, Dir  string
			GoFiles, Imports []string
		}
		testdev.OK(t, d.Decode(&p))
		if strings.HasPrefix(p.ImportPath+"/", module+"/tracker/") || strings.HasPrefix(p.ImportPath+"/", module+"/internal/engine/") || p.ImportPath == signal || slices.Contains(p.Imports, signal) {
			for _, name := range p.GoFiles {
				files = append(files, filepath.Join(p.Dir, name))
			}
		}
	}
	return files
}

// build compiles this command with an instrumented tracker, passing each of its
// files through patch first.
func build(t *testing.T, patch func(source string) string) (binary string) {
	dir, overlay := t.TempDir(), map[string]string{}
	for i, path := range sources(t) {
		source := patch(string(testdev.Must(os.ReadFile(path))(t)))
		overlay[path] = filepath.Join(dir, fmt.Sprint(i, ".go"))
		testdev.OK(t, os.WriteFile(overlay[path], testdev.Must(instrument(path, source))(t), 0o600))
	}
	index, binary := filepath.Join(dir, "overlay.json"), filepath.Join(dir, "interleave.exe")
	testdev.OK(t, os.WriteFile(index, testdev.Must(json.Marshal(map[string]any{"Replace": overlay}))(t), 0o600))
	goTool(t, "build", "-ldflags=-s -w", "-overlay", index, "-o", binary, ".")
	return binary
}

// A rewriter edits text and adds no line, so that traces point into the real files.
type rewriter struct {
	source string
	edits  []edit
	comms  map[token.Pos]bool // the arrows of select cases
}

type edit struct {
	from, to token.Pos // offsets, counting from one
	text     string
}

func instrument(path, source string) ([]byte, error) {
	file, err := parser.ParseFile(token.NewFileSet(), path, source, parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	r := rewriter{source: source, comms: map[token.Pos]bool{}}
	r.insert(file.Name.End(), `; import sched "`+module+`/internal/sched"`)
	ast.Inspect(file, r.visit)
	slices.SortStableFunc(r.edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	var out []byte
	at := token.Pos(1)
	for _, e := range r.edits {
		out, at = append(append(out, source[at-1:e.from-1]...), e.text...), e.to
	}
	out = append(append(out, source[at-1:]...), "\nvar _ sched.Bool\n"...)
	for _, spec := range file.Imports {
		if name := filepath.Base(strings.Trim(spec.Path.Value, `"`)); standIns[name] != nil {
			out = fmt.Appendf(out, "var _ %s.%s\n", name, standIns[name][0]) // it may have no other use left
		}
	}
	return out, nil
}

func (r *rewriter) insert(at token.Pos, text string) { r.replace(at, at, text) }

func (r *rewriter) replace(from, to token.Pos, text string) {
	r.edits = append(r.edits, edit{from, to, text})
}

func (r *rewriter) text(n ast.Node) string { return r.source[n.Pos()-1 : n.End()-1] }

func (r *rewriter) visit(n ast.Node) bool {
	switch n := n.(type) {
	case *ast.SelectorExpr:
		if pkg, ok := n.X.(*ast.Ident); ok && slices.Contains(standIns[pkg.Name], n.Sel.Name) {
			r.replace(pkg.Pos(), pkg.End(), "sched")
		}
	case *ast.GoStmt:
		r.replace(n.Pos(), n.Call.Pos(), "sched.Go(func() { ")
		r.insert(n.End(), " })")
	case *ast.UnaryExpr:
		if n.Op == token.ARROW && !r.comms[n.OpPos] {
			r.insert(n.X.Pos(), "sched.Filled(")
			r.insert(n.End(), ")")
		}
	case *ast.SelectStmt:
		r.rewriteSelect(n)
	}
	return true
}

// rewriteSelect makes a select that can block a switch on the scheduler's choice.
func (r *rewriter) rewriteSelect(s *ast.SelectStmt) {
	var ready []string
	for _, c := range s.Body.List {
		if comm := c.(*ast.CommClause).Comm; comm != nil {
			ready = append(ready, r.readiness(comm))
		}
	}
	if len(ready) < len(s.Body.List) {
		r.insert(s.Pos(), "sched.Step(); ")
		return
	}
	r.replace(s.Pos(), s.Body.Pos(), "switch sched.Select("+strings.Join(ready, ", ")+") ")
	for i, c := range s.Body.List {
		c, label := c.(*ast.CommClause), fmt.Sprintf("case %d: ", i)
		if i == len(ready)-1 {
			label = "default: " // a switch needs one to end a function
		}
		r.replace(c.Pos(), c.Comm.Pos(), label)
		r.replace(c.Colon, c.Colon+1, ";")
	}
}

func (r *rewriter) readiness(comm ast.Stmt) string {
	var receive ast.Expr
	switch comm := comm.(type) {
	case *ast.SendStmt:
		return "sched.Sendable(" + r.text(comm.Chan) + ")"
	case *ast.ExprStmt:
		receive = comm.X
	case *ast.AssignStmt:
		receive = comm.Rhs[0]
	}
	arrow := ast.Unparen(receive).(*ast.UnaryExpr)
	r.comms[arrow.OpPos] = true
	return "sched.Receivable(" + r.text(arrow.X) + ")"
}
