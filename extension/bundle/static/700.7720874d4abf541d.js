"use strict";(self.rspackChunkgpulab=self.rspackChunkgpulab||[]).push([[700],{20(e,r,t){var n=t(21),o=t.n(n),a=t(22),i=(t.n(a))()(o());i.push([e.id,`.gpulab-status {
  padding: 0 6px;
  line-height: var(--jp-statusbar-height);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  white-space: nowrap;
}

.gpulab-kernels {
  overflow: auto;
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
}

.gpulab-kernels > * {
  display: block;
  box-sizing: border-box;
  width: 100%;
  margin: 0;
  padding: 8px 12px;
  border: 0;
  border-bottom: 1px solid var(--jp-border-color2);
  background: none;
  color: inherit;
  font: inherit;
  text-align: left;
}

.gpulab-kernels h2 {
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  letter-spacing: 1px;
  text-transform: uppercase;
}

.gpulab-kernels button:hover {
  background: var(--jp-layout-color2);
  cursor: pointer;
}

.gpulab-kernels .gpulab-name {
  font-family: var(--jp-code-font-family);
  font-weight: 600;
}

.gpulab-kernels .gpulab-problem {
  color: var(--jp-error-color1);
}

.cm-line.gpulab-line {
  background: rgb(229 57 53 / 14%);
  box-shadow: inset 3px 0 var(--jp-error-color1);
}

.cm-line.gpulab-line::after {
  content: attr(data-gpulab);
  margin-left: 2em;
  color: var(--jp-error-color1);
  font-family: var(--jp-ui-font-family);
  font-style: italic;
}

.cm-line.gpulab-line[data-gpulab="note"] {
  background: rgb(255 160 0 / 14%);
  box-shadow: inset 3px 0 var(--jp-warn-color1);
}

.cm-line.gpulab-line[data-gpulab="note"]::after {
  color: var(--jp-warn-color0);
}

.gpulab-stand-in:not(:has(*)) {
  color: var(--jp-ui-font-color2);
  font-family: var(--jp-ui-font-family);
  font-size: 12px;
}
`,""]),t.d(r,{},{A:i})},22(e){e.exports=function(e){var r=[];return r.toString=function(){return this.map(function(r){var t="",n=void 0!==r[5];return r[4]&&(t+="@supports (".concat(r[4],") {")),r[2]&&(t+="@media ".concat(r[2]," {")),n&&(t+="@layer".concat(r[5].length>0?" ".concat(r[5]):""," {")),t+=e(r),n&&(t+="}"),r[2]&&(t+="}"),r[4]&&(t+="}"),t}).join("")},r.i=function(e,t,n,o,a){"string"==typeof e&&(e=[[null,e,void 0]]);var i={};if(n)for(var c=0;c<this.length;c++){var l=this[c][0];null!=l&&(i[l]=!0)}for(var s=0;s<e.length;s++){var u=[].concat(e[s]);n&&i[u[0]]||(void 0!==a&&(void 0===u[5]||(u[1]="@layer".concat(u[5].length>0?" ".concat(u[5]):""," {").concat(u[1],"}")),u[5]=a),t&&(u[2]&&(u[1]="@media ".concat(u[2]," {").concat(u[1],"}")),u[2]=t),o&&(u[4]?(u[1]="@supports (".concat(u[4],") {").concat(u[1],"}"),u[4]=o):u[4]="".concat(o)),r.push(u))}},r}},21(e){e.exports=function(e){return e[1]}},14(e){var r=[];function t(e){for(var t=-1,n=0;n<r.length;n++)if(r[n].identifier===e){t=n;break}return t}function n(e,n){for(var o={},a=[],i=0;i<e.length;i++){var c=e[i],l=n.base?c[0]+n.base:c[0],s=o[l]||0,u="".concat(l," ").concat(s);o[l]=s+1;var p=t(u),f={css:c[1],media:c[2],sourceMap:c[3],supports:c[4],layer:c[5]};if(-1!==p)r[p].references++,r[p].updater(f);else{var d=function(e,r){var t=r.domAPI(r);return t.update(e),function(r){r?(r.css!==e.css||r.media!==e.media||r.sourceMap!==e.sourceMap||r.supports!==e.supports||r.layer!==e.layer)&&t.update(e=r):t.remove()}}(f,n);n.byIndex=i,r.splice(i,0,{identifier:u,updater:d,references:1})}a.push(u)}return a}e.exports=function(e,o){var a=n(e=e||[],o=o||{});return function(e){e=e||[];for(var i=0;i<a.length;i++){var c=t(a[i]);r[c].references--}for(var l=n(e,o),s=0;s<a.length;s++){var u=t(a[s]);0===r[u].references&&(r[u].updater(),r.splice(u,1))}a=l}}},16(e){var r={};e.exports=function(e,t){var n=function(e){if(void 0===r[e]){var t=document.querySelector(e);if(window.HTMLIFrameElement&&t instanceof window.HTMLIFrameElement)try{t=t.contentDocument.head}catch(e){t=null}r[e]=t}return r[e]}(e);if(!n)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");n.appendChild(t)}},18(e){e.exports=function(e){var r=document.createElement("style");return e.setAttributes(r,e.attributes),e.insert(r,e.options),r}},17(e,r,t){e.exports=function(e){var r=t.nc;r&&e.setAttribute("nonce",r)}},15(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var r=e.insertStyleElement(e);return{update:function(t){var n,o,a;n="",t.supports&&(n+="@supports (".concat(t.supports,") {")),t.media&&(n+="@media ".concat(t.media," {")),(o=void 0!==t.layer)&&(n+="@layer".concat(t.layer.length>0?" ".concat(t.layer):""," {")),n+=t.css,o&&(n+="}"),t.media&&(n+="}"),t.supports&&(n+="}"),(a=t.sourceMap)&&"u">typeof btoa&&(n+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),e.styleTagTransform(n,r,e.options)},remove:function(){var e;null===(e=r).parentNode||e.parentNode.removeChild(e)}}}},19(e){e.exports=function(e,r){if(r.styleSheet)r.styleSheet.cssText=e;else{for(;r.firstChild;)r.removeChild(r.firstChild);r.appendChild(document.createTextNode(e))}}},13(e,r,t){var n=t(14),o=t.n(n),a=t(15),i=t.n(a),c=t(16),l=t.n(c),s=t(17),u=t.n(s),p=t(18),f=t.n(p),d=t(19),v=t.n(d),b=t(20),g={};g.styleTagTransform=v(),g.setAttributes=u(),g.insert=l().bind(null,"head"),g.domAPI=i(),g.insertStyleElement=f(),o()(b.A,g),b.A&&b.A.locals&&b.A.locals}}]);